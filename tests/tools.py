"""Tools, and chat templates that show them, each with one habit of a real model's."""


def tool(name, required=(), definitions=None, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}
    return {"type": "function", "function": {"name": name, "parameters": parameters | (definitions or {})}}


RUN = tool(
    "run", ["code"], code={"type": "string"}, count={"type": "integer"}, dry={"type": "boolean"}, env={"type": "object"}
)
TOOLS = [RUN, {"type": "function", "function": {"name": "now"}}]

_HEAD = "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
_TAIL = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"

# As Qwen3's: it trims a reply, writes its calls anew, and drops its reasoning once the user has spoken again.
REWRITING = (
    _HEAD
    + """{% for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning_content and not messages[loop.index:] | selectattr("role", "eq", "user") | list %}<think>
{{ message.reasoning_content }}
</think>

{% endif %}{{ message.content.split("</think>")[-1] | trim }}{% for call in message.tool_calls %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}"""
    + _TAIL
)

# As SmolLM3's: it reads nothing of a message but its content.
CONTENT_ONLY = (
    _HEAD
    + """{# It answers <tool_call>{"name": ...}</tool_call>. #}
{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}<|im_end|>
{% endfor %}"""
    + _TAIL
)
