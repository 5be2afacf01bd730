"""Chat templates in the styles that models are published with, and a small tokenizer for them."""

import json

import tokenizers

SPECIALS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|head|>", "<|/head|>", "<|eot|>", "<|eom|>"]
_ASK = "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"


def _chatml(body):
    return "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}" + body + "{{ '\n' }}{% endfor %}" + _ASK


CHATML = _chatml("{{ m.content + '<|im_end|>' }}")
TRIMMING = _chatml("{{ m.content | trim }}<|im_end|>")
GENERATION = _chatml(
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}"
)
SHORT_GENERATION = GENERATION.replace("<|im_end|>{% endgeneration %}", "{% endgeneration %}<|im_end|>")
PARTS = _chatml(
    "{% for part in m.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}<|im_end|>"
)

HEADERS = """{{ bos_token }}
{%- for m in messages %}
    {%- if m.role == 'developer' %}{% continue %}{% endif %}
    {{- '<|head|>%s<|/head|>\n\n' % m.role }}
    {%- if m.tool_calls %}
        {{- m.tool_calls[0].function | tojson }}<|eom|>
    {%- else %}
        {{- m.content }}<|eot|>
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|head|>{}<|/head|>\n\n'.format('assistant') }}{% endif %}"""

# The system's message moves to the user's last turn.
INST = """{%- set system = messages[0].content if messages[0].role == 'system' else none %}
{%- set turns = messages[1:] if system else messages %}
{{- bos_token }}
{%- for m in turns %}
    {%- if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('Roles must alternate') }}{% endif %}
    {%- if m.role == 'user' %}
        {{- '[INST] ' ~ (system ~ '\n\n' if system and loop.revindex <= 2 else '') ~ m.content ~ ' [/INST]' }}
    {%- else %}
        {{- m.content + eos_token }}
    {%- endif %}
{%- endfor %}"""

TOOLS = "{% if tools %}{{ tools | map('tojson', indent=2) | join('\n') | indent(2) }}{% endif %}" + _chatml(
    "{{ m.content }}{% for call in m.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}<|im_end|>"
)

# A result's header names the function of the call before it.
NAMED_RESULTS = "{% set last = namespace(name=none) %}" + _chatml(
    "{% if m.role == 'tool' %}{{ last.name or raise_exception('No call') }}: {% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}{% set last.name = call.function.name %}"
    "<call>{{ call.function | tojson }}</call>{% endfor %}<|im_end|>"
)

# Only the last turn keeps its reasoning, and it gets an empty block if it has none.
REASONING = _chatml(
    "{% set said = m.content.split('</think>')[-1] if m.role == 'assistant' else m.content %}"
    "{% if loop.last and m.role == 'assistant' %}<think>"
    "{{ m.reasoning_content or m.content.rpartition('</think>')[0].replace('<think>', '') }}</think>{% endif %}"
    "{{ said }}<|im_end|>"
)


def save_tokenizer(folder, template=None, specials=SPECIALS, **config):
    """A byte-level tokenizer with a few merges, saved with its template as the Hub would have it."""
    merges = [("Ċ", "Ċ"), ("h", "e"), ("Ġ", "t"), ("Ġt", "he"), ("i", "s")]
    vocabulary = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({token: n for n, token in enumerate(vocabulary)}, merges))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = tokenizers.processors.ByteLevel(trim_offsets=True)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>", **config}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if template is not None:
        (folder / "chat_template.jinja").write_text(template)
    return tokenizer
