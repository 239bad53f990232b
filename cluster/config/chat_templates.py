"""The opt-in wrapper that leaves an agent's later system messages where they are."""

from string import Template

# vLLM leaves such messages alone once the template takes them, and takes 'developer' for a sign that it knows the role.
_PRELUDE = Template("""
{%- set warmpod = namespace(messages=[], begun=false) -%}
{%- for message in messages -%}
    {%- set is_system = message.role in ['system', 'developer'] -%}
    {%- set warmpod.begun = warmpod.begun or not is_system -%}
    {%- set role = 'user' if is_system and warmpod.begun else $leading_role if is_system else message.role -%}
    {%- set warmpod.messages = warmpod.messages + [dict(message, role=role)] -%}
{%- endfor -%}
{%- set messages = warmpod.messages -%}
""")


def keeping_system_messages(template: str) -> str:
    """Each becomes a user message. The text of a chat that has none stays the same."""
    knows_developer = "'developer'" in template or '"developer"' in template
    prelude = _PRELUDE.substitute(leading_role="message.role" if knows_developer else "'system'")
    return prelude.strip().removesuffix("-%}") + "%}\n" + template  # Jinja drops this one newline
