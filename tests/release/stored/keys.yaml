version: 1
keys:
- id: sk-3b65463e3
  sha256: ad795fa2bf3c625c09417989d83c4c4e82e5a2bbc7d641a283cf8aca80ccb1fb
  tenant: search
  user: ada
  expires: '2099-01-01T00:00:00Z'
- id: sk-d3d55aeef
  sha256: 559d18c7099af04805618627b4d086c603feb63d8904da819d1f65f7722860a1
  tenant: portal
  gateway:
    tenant_header: x-team
    user_header: x-user
