"""What a policy file may say. Every error names the key that is wrong."""

import difflib
import gc
import re
import ssl
from collections.abc import Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    HttpUrl,
    ValidationError,
    field_validator,
    model_validator,
)
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from admission.bounds.findings import show
from admission.bounds.limits import DEFAULT_MAX_TOKENS
from admission.bounds.table import NAMES, OF_USERS, TABLE, Bound, Rule
from admission.policy.profiles import PROFILES
from admission.process.errors import SetupError

RULES_BY_NAME = {rule.name: rule for rule in TABLE}


class _KeyProblem(ValueError):
    def __init__(self, key: object, problem: str) -> None:
        super().__init__(problem)
        self.key = str(key)


def _unknown(key: object, known: Iterable[str]) -> _KeyProblem:
    nearest = difflib.get_close_matches(str(key), list(known), n=1, cutoff=0)[0]
    return _KeyProblem(key, f"unknown key; the nearest known one is {nearest}")


def _read_limit(rule: Rule, value: Any) -> float:
    if not rule.unit:
        raise _KeyProblem(rule.name, "this bound has no number to set")
    if isinstance(value, str):
        with suppress(ValueError):
            value = float(value)
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not (is_number and rule.least <= value <= rule.most) or (rule.whole and value % 1):
        kind = "whole number" if rule.whole else "number"
        raise _KeyProblem(
            rule.name, f"must be a {kind} from {show(rule.least)} to {show(rule.most)}"
        )
    return int(value) if rule.whole else float(value)


def _read_limits(section: Any) -> dict[Bound, float | None]:
    if not isinstance(section, dict):
        raise ValueError("must be a mapping from bounds to numbers")
    limits: dict[Bound, float | None] = {}
    for name, value in section.items():
        if name not in RULES_BY_NAME:
            raise _unknown(name, (rule.name for rule in TABLE if rule.unit))
        rule = RULES_BY_NAME[name]
        limits[rule.bound] = None if value is None else _read_limit(rule, value)
    return limits


# From a bound to its number, or to None where the number is lifted.
LimitSection = Annotated[dict[Any, Any], BeforeValidator(_read_limits)]

ANY_CASE = BeforeValidator(lambda word: word.strip().lower() if isinstance(word, str) else word)
Mode = Annotated[Literal["enforce", "observe"], ANY_CASE]
Fate = Annotated[Literal["pass", "refuse"], ANY_CASE]
Names = Annotated[tuple[str, ...], BeforeValidator(lambda x: [x] if isinstance(x, str) else x)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, section: Any) -> Any:
        if section is None:
            return {}
        if not isinstance(section, dict):
            raise ValueError("must be a mapping")
        for key in section:
            if key not in cls.model_fields:
                raise _unknown(key, cls.model_fields)
        # A heading whose lines are all commented out reads as null.
        return {key: value for key, value in section.items() if value is not None}


class _LimitedSection(Section):
    limits: LimitSection = {}
    audit_limits: LimitSection = {}
    user_limits: LimitSection = {}
    refused_fields: Names | None = None
    allowed_fields: Names | None = None

    @field_validator("limits")
    @classmethod
    def _defaults_stay(cls, limits: dict[Bound, float | None]) -> dict[Bound, float | None]:
        for rule in TABLE:
            if rule.default is not None and limits.get(rule.bound, 0) is None:
                raise _KeyProblem(rule.name, "null lifts only a limit that has no default")
        return limits

    @field_validator("user_limits")
    @classmethod
    def _count_requests(cls, limits: dict[Bound, float | None]) -> dict[Bound, float | None]:
        for bound in limits.keys() - OF_USERS:
            allowed = ", ".join(sorted(NAMES[each] for each in OF_USERS))
            raise _KeyProblem(NAMES[bound], f"a user's limits can only be {allowed}")
        return limits


class TargetSection(Section):
    first_token_seconds: float | None = Field(default=None, gt=0)
    tokens_per_second: float | None = Field(default=None, gt=0)

    @model_validator(mode="after")
    def _says_something(self) -> "TargetSection":
        if not (self.first_token_seconds or self.tokens_per_second):
            raise ValueError("needs first_token_seconds, tokens_per_second or both")
        return self


class TenantSection(_LimitedSection):
    weight: float = Field(default=1, ge=0.001, le=1e6)
    priority: int = 0
    target: TargetSection | None = None
    preemptible: bool = False
    isolate_cache: bool = True
    models: Names | None = None
    mode: Mode | None = None


def _origins(given: Any) -> tuple[str, ...]:
    """An SDK's base URL, which ends in /v1, names the same engine."""
    origins = []
    for each in given if isinstance(given, list) else [given]:
        text = str(each).strip()
        if not (found := re.fullmatch(r"(https?://)?([\w.:\[\]-]+)(?:/v1)?/?", text, re.I)):
            hint = ". Variables are not filled in" * ("$" in text)
            raise ValueError(f"must be http://HOST:PORT or https://HOST:PORT, not {text}{hint}")
        origins.append(str(HttpUrl(f"{found[1] or 'http://'}{found[2]}")).rstrip("/"))
    return tuple(dict.fromkeys(origins))


def authorization(file: Path | None) -> dict[str, str]:
    """The header that carries an engine's own key. Raises ValueError, which never quotes it."""
    try:
        key = file.read_text(encoding="utf-8-sig", errors="replace").strip() if file else None
    except OSError as error:
        raise ValueError(f"cannot read {file}: {error.strerror}") from error
    if key is not None and not re.fullmatch("[!-~]+", key):
        raise ValueError(f"{file} must hold one key, and nothing else")
    return {"authorization": f"Bearer {key}"} if key else {}


class EngineSection(Section):
    # Each address of each of these is a replica, and the guard chooses among them.
    url: Annotated[tuple[str, ...], BeforeValidator(_origins)] = ()
    api_key_file: Path | None = None
    # The CA of its certificates, in place of the system's.
    ca_file: Path | None = None
    max_sequences: int | None = Field(default=None, ge=1)
    cache_tokens: int | None = Field(default=None, ge=1)
    metrics_url: HttpUrl | None = None

    @field_validator("api_key_file")
    @classmethod
    def _holds_a_key(cls, file: Path) -> Path:
        authorization(file)
        return file

    @field_validator("ca_file")
    @classmethod
    def _holds_certificates(cls, file: Path) -> Path:
        try:
            ssl.create_default_context(cafile=file)
        except OSError as error:
            raise ValueError(f"{file} must hold certificates in PEM: {error.strerror}") from error
        return file

    @property
    def has_tls(self) -> bool:
        return any(str(url).startswith("https") for url in (*self.url, self.metrics_url))

    @model_validator(mode="after")
    def _says_something(self) -> "EngineSection":
        if not (
            self.url
            or self.max_sequences
            or self.cache_tokens
            or self.metrics_url
            or self.api_key_file
        ):
            raise ValueError("needs url, max_sequences, cache_tokens or metrics_url")
        if self.url and self.metrics_url:
            raise ValueError("has url and metrics_url; remove the second, since url finds the page")
        return self


# For a million tokens. With six decimals, a token costs a whole number of trillionths.
Rate = Annotated[Decimal, Field(ge=0, le=10**9, decimal_places=6)]


class PriceSection(Section):
    prompt: Rate = Decimal(0)
    # That of the prompt if it is left out.
    cached: Rate | None = None
    output: Rate = Decimal(0)


class ModelSection(Section):
    # If it is left out, the model's engine is asked.
    path: str | None = None
    revision: str | None = None
    served_as: str | None = None
    aliases: Names = ()
    context_tokens: int | None = Field(default=None, ge=2)
    price: PriceSection | None = None
    engine: EngineSection | None = None


class PolicyFile(_LimitedSection):
    profile: Annotated[str, ANY_CASE] = "default"
    mode: Mode = "enforce"
    # If it is unset, they are refused where the engines list their models.
    unknown_models: Fate | None = None
    unknown_paths: Fate = "refuse"
    passed_paths: Names = ()
    default_max_tokens: int = Field(default=DEFAULT_MAX_TOKENS, ge=1, lt=2**31)
    cached_token_price: float = Field(default=1, ge=0, le=1)
    engine: EngineSection | None = None
    tenants: dict[str, TenantSection] = {}
    models: dict[str, ModelSection] = {}

    @cached_property
    def engines(self) -> dict[str, EngineSection]:
        """By the name of each model that has one, and under "" the policy's own."""
        sections = {"": self.engine} | {name: each.engine for name, each in self.models.items()}
        if self.engine and self.engine.url:
            # A model whose engine is not located runs where the policy's own does.
            shared = {key: getattr(self.engine, key) for key in ("url", "api_key_file", "ca_file")}
            for name, own in sections.items():
                if not (own and (own.url or own.metrics_url)):
                    sections[name] = own.model_copy(update=shared) if own else self.engine
        return {name: section for name, section in sections.items() if section}

    @field_validator("passed_paths")
    @classmethod
    def _are_paths(cls, paths: tuple[str, ...]) -> tuple[str, ...]:
        for path in (each for each in paths if not re.fullmatch(r"/[\w./:*-]+", each)):
            raise ValueError(f"must be paths such as /v1/audio/speech or /v1/files/*, not {path}")
        return tuple(path.rstrip("/") for path in paths)

    @field_validator("profile")
    @classmethod
    def _known_profile(cls, profile: str) -> str:
        if profile not in PROFILES:
            raise ValueError(f"must be one of {', '.join(PROFILES)}")
        return profile


def load_yaml(content: bytes) -> Any:
    # Collecting among the nodes of 10,000 tenants would pause every call for up to half a second.
    gc.disable()
    try:
        # The C parser refuses some YAML 1.2, such as {url: http://a}.
        return YAML(typ="safe", pure=True).load(content)
    except ValueError as error:
        raise SetupError(f"a date or number is wrong: {error}") from error
    finally:
        gc.enable()


def parse(content: bytes, engine_url: Sequence[str] = ()) -> PolicyFile:
    """`engine_url` is from the command line, and replaces the file's."""
    try:
        document = load_yaml(content)
        document = {} if document is None else document
        if engine_url and isinstance(document, dict):
            own = document.get("engine") if isinstance(document.get("engine"), dict) else {}
            document["engine"] = {**(own or {}), "url": list(engine_url), "metrics_url": None}
        return PolicyFile.model_validate(document)
    except (YAMLError, ValidationError) as error:
        raise explained(error) from error


def explained(error: YAMLError | ValidationError) -> SetupError:
    """One line that names the place in the file."""
    if isinstance(error, MarkedYAMLError):
        return SetupError(f"line {error.problem_mark.line + 1}: {error.problem}")
    if isinstance(error, YAMLError):
        return SetupError(str(error).splitlines()[0])
    first = error.errors()[0]
    cause = first.get("ctx", {}).get("error")
    path = [*map(str, first["loc"]), *([cause.key] if isinstance(cause, _KeyProblem) else [])]
    return SetupError(f"{'.'.join(path) or 'the file'}: {cause or first['msg']}")
