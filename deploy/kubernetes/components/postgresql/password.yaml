apiVersion: apps/v1
kind: Deployment
metadata:
  name: admission
spec:
  template:
    spec:
      containers:
        - name: admission
          env:
            # Apart from the URL, so that it may hold any character.
            - name: PGPASSWORD
              valueFrom:
                secretKeyRef: {name: admission-postgresql, key: password}
