"""Tiny tokenizers and chat templates of the published kinds.

Each template has `generation` tags around what the loss should cover. Only Transformers reads them.
"""

import json
from functools import cache

from tokenizers import Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as splitters

from runtime.data.tokens import LANGUAGE, TOKENIZER
from tests.data.tokenizer import sentences

BOS, EOS, START, END = SPECIAL = ["<s>", "</s>", "<|start|>", "<|end|>"]
ROLES = {"bos_token": BOS, "eos_token": EOS}

TEMPLATES = {
    "chatml": """
{%- if messages[0].role != 'system' %}{{ '<|start|>system\\nthe good card<|end|>\\n' }}{% endif %}
{%- for m in messages %}
  {{- '<|start|>' + m.role + '\\n' }}
  {%- if m.role == 'assistant' %}{% generation %}{{ m.content }}<|end|>{% endgeneration %}
  {%- else %}{{ m.content }}<|end|>{% endif %}
  {{- '\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start|>assistant\\n' }}{% endif %}""",
    "trimming, dated, with tools": """
{{- bos_token }}Year {{ strftime_now('%Y') }}
{% if tools is not none %}{{ tools | tojson(indent=1) }}{% endif %}
{% for m in messages %}
  {% if m.role == 'developer' %}{% continue %}{% endif %}
<|start|>{{ m.role }}<|start|>

  {% if m.role != 'assistant' %}{{ m.content | trim }}<|end|>
  {%- elif 'tool_calls' in m %}{% generation %}{{ m.tool_calls | tojson }}<|end|>{% endgeneration %}
  {%- else %}{% generation %}{{ m.content | trim }}<|end|>{% endgeneration %}{% endif %}
{% endfor %}
{% if add_generation_prompt %}<|start|>assistant<|start|>

{% endif %}""",
    "forgetting earlier thoughts": """
{%- for m in messages %}
  {{- '<|start|>' ~ m.role ~ '\\n' }}
  {%- if m.role == 'assistant' %}
    {%- set thought, _, said = m.content.rpartition('</think>') %}
    {%- generation %}
      {%- if loop.last %}
        {{- '<think>' ~ (m.reasoning_content or thought.replace('<think>', '')) ~ '</think>\\n' }}
      {%- endif %}{{ said.lstrip() }}<|end|>
    {%- endgeneration %}
  {%- else %}{{ m.content }}<|end|>{% endif %}
  {{- '\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start|>assistant\\n' }}{% endif %}""",
    "no cue, and the system in the last question": """
{%- set found = namespace(system='', last=0) %}
{%- for m in messages %}
  {%- if m.role == 'system' %}{% set found.system = m.content + '\\n' %}{% endif %}
  {%- if m.role == 'user' %}{% set found.last = loop.index %}{% endif %}
{%- endfor %}{{ bos_token }}
{%- for m in messages %}
  {%- if m.role == 'user' %}[Q] {{ found.system if loop.index == found.last }}{{ m.content }} [A]
  {%- elif m.role == 'assistant' %} {% generation %}{{ m.content.strip() + eos_token }}
  {%- endgeneration %}{% endif %}
{%- endfor %}""",
    "a cue that no answer has, and a system turn required": """
{%- if messages[0].role != 'system' %}{{ raise_exception('Start with a system turn') }}{% endif %}
{%- for m in messages %}
  {%- if m.role == 'assistant' %}<|start|>{% generation %}{{ m.content }}</s>{% endgeneration %}
  {%- else %}{{ dict(m, role=m.role.upper()).values() | join(': ') }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|start|>Let me think{% endif %}""",
}
CHATML = TEMPLATES["chatml"]


@cache
def library(kind="bytes"):
    """As GPT-2's; or for "pieces" as Llama 2's, which marks a text's start and splits no words."""
    tokenizer, special = Tokenizer(models.BPE(byte_fallback=kind == "pieces")), [*SPECIAL]
    if kind == "bytes":
        tokenizer.pre_tokenizer = splitters.ByteLevel(add_prefix_space=False)
        tokenizer.decoder, alphabet = decoders.ByteLevel(), splitters.ByteLevel.alphabet()
    else:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer, alphabet = normalizers.Sequence(steps), []
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
        tokenizer.post_processor = processors.TemplateProcessing(f"{BOS} $A", None, [(BOS, 0)])
        special += [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(
        vocab_size=320, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([f"{text}\n\n" for text in sentences(50)], trainer)
    described = json.loads(tokenizer.to_str())
    del described["added_tokens"][len(SPECIAL) :]
    return Tokenizer.from_str(json.dumps(described))


def settings(template=CHATML):
    return {"chat_template": template, "special_tokens": ROLES, "end_tokens": [SPECIAL.index(EOS)]}


def files(template=CHATML, kind="bytes"):
    """Those that make an artifact a language model."""
    content = library(kind).to_str()
    return {TOKENIZER: content.encode(), LANGUAGE: json.dumps(settings(template)).encode()}


def turns(*contents, system=None):
    """A user's and an assistant's in turn."""
    first = [{"role": "system", "content": system}] if system else []
    roles = ["user", "assistant"] * len(contents)
    return first + [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
