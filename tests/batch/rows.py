"""Rows for a batch's input."""


def row(number, **fields):
    return {"custom_id": f"r{number}", "prompt": f"Row {number}", "max_tokens": 2, "temperature": 0} | fields


def rows(count):
    return [row(number) for number in range(count)]


def ids(some):
    return [each["custom_id"] for each in some]


def codes(some):
    return [(each.get("error") or {}).get("code") for each in some]
