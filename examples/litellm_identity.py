"""A hook for LiteLLM, which tells the guard each request's team and user.

LiteLLM has a setting for that too, but it lets a request's body replace the headers that it adds.
"""

from typing import Any

from litellm.integrations.custom_logger import CustomLogger


class Identity(CustomLogger):  # type: ignore[misc]
    async def async_pre_call_hook(
        self, user_api_key_dict: Any, cache: Any, data: dict[str, Any], call_type: str
    ) -> dict[str, Any]:
        for key in ("headers", "default_headers", "provider_specific_header"):
            data.pop(key, None)
        data["extra_headers"] = {
            "x-litellm-user_api_key_team_alias": user_api_key_dict.team_alias or "",
            "x-litellm-user_api_key_user_id": user_api_key_dict.user_id or "",
        }
        return data


hook = Identity()
