"""The field names that are recognized without a setting, in normalized form."""

LIST_FIELDS = ("turns", "messages", "conversations", "conversation")
PROMPT_FIELDS = ("prompt", "question", "text", "input", "instruction", "problem", *LIST_FIELDS)
# In order of preference.
REFERENCE_FIELDS = (
    *("reference", "answer", "output", "canonical_solution", "query", "response", "completion"),
    *("target", "solution", "summary", "sql"),
)
SYSTEM_FIELDS = ("system", "system_prompt", "system_message")
TOOL_FIELDS = ("tools", "functions")
DATABASE_FIELDS = ("db_id", "database", "db")
KNOWN_FIELDS = frozenset(
    (*PROMPT_FIELDS, *REFERENCE_FIELDS, *SYSTEM_FIELDS, *DATABASE_FIELDS, "context", "id", "label")
)
