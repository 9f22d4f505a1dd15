"""`response_format` and `tools`, as a grammar in llguidance's Lark dialect."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from omnistage.cluster.api.bodies import Body
from omnistage.cluster.api.errors import ApiError
from omnistage.stages.documents import repeated
from omnistage.stages.errors import listed, quoted
from omnistage.stages.prompts.tools import CALL_END, CALL_TAG, call_head

# Free whitespace lets a weak model write nothing else until its tokens run out.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


class JsonSchema(Body):
    name: str | None = None
    description: str | None = None
    schema_: dict[str, Any] = Field({"type": "object"}, alias="schema")
    strict: bool = False


class PlainFormat(Body):
    type: Literal["text", "json_object"]


class SchemaFormat(Body):
    type: Literal["json_schema"]
    json_schema: JsonSchema


class Named(Body):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")


class Function(Named):
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Body):
    type: Literal["function"]
    function: Function


class NamedTool(Body):
    type: Literal["function"]
    function: Named


class AllowedTools(Body):
    mode: Literal["auto", "required"]
    tools: list[NamedTool] = Field(min_length=1)


class AllowedChoice(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


ResponseFormat = Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")]
ToolChoice = Literal["none", "auto", "required"] | Annotated[NamedTool | AllowedChoice, Field(discriminator="type")]


def answer_rule(format: ResponseFormat | None, max_depth: int) -> str | None:
    """None stands for free text."""
    if isinstance(format, SchemaFormat):
        options = {"coerce_one_of": not format.json_schema.strict}
        return _json_rule(format.json_schema.schema_, options, "response_format", max_depth)
    return _json_rule({"type": "object"}, {}, "response_format", 1) if format and format.type != "text" else None


def tools_grammar(
    tools: Sequence[Tool], choice: ToolChoice, parallel: bool, answer: str | None, max_depth: int, lead: str = ""
) -> str:
    """`lead` is a text that must come before a required call."""
    functions = {tool.function.name: tool.function for tool in tools}
    if twice := repeated(tool.function.name for tool in tools):
        raise ApiError(f"tools has two functions named {quoted(twice[0])}", "tools")
    names, required = list(functions), choice != "auto"
    if isinstance(choice, NamedTool):
        names, parallel = [choice.function.name], False
    elif isinstance(choice, AllowedChoice):
        names = [tool.function.name for tool in choice.allowed_tools.tools]
        required = choice.allowed_tools.mode == "required"
    if unknown := set(names) - set(functions):
        raise ApiError(f"tool_choice names {listed(unknown)}, but tools has {listed(functions)}", "tool_choice")

    tag, end = json.dumps(CALL_TAG), json.dumps(CALL_END)
    if required:
        rules = [f"start: {json.dumps(lead + CALL_TAG, ensure_ascii=False)} calls"]
    elif answer:
        rules = [f"start: answer | {tag} calls", f"answer: {answer}"]
    else:
        rules = ["start: TEXT | lead calls", f"lead[lazy]: TEXT {tag}", r"TEXT: /(.|\n)*/"]
    rules.append(f'calls: call ("\\n" {tag} call)*' if parallel else "calls: call")
    calls = [f"{json.dumps(call_head(name))} arguments_{index} {end}" for index, name in enumerate(names)]
    rules.append(f"call: {' | '.join(calls)}")
    for index, function in enumerate(functions[name] for name in names):
        schema = {"type": "object"} | (function.parameters or _NO_ARGUMENTS)
        options = {"lenient": not function.strict}
        rules.append(f"arguments_{index}: {_json_rule(schema, options, 'tools', max_depth)}")
    return "\n".join(rules)


def _json_rule(schema: dict[str, Any], options: dict[str, bool], param: str, max_depth: int) -> str:
    if (depth := _depth(schema)) > max_depth:
        raise ApiError(f"a schema in {param} nests {depth} deep, and max_schema_depth is {max_depth}", param)
    return "%json " + json.dumps(schema | {"x-guidance": _LAYOUT | options})


def _depth(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)
