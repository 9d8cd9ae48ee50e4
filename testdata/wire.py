"""A second implementation of docs/wire.md, which shares no code with the Go one.

It runs the page's own Python, adds the stored formats, and checks every vector.
Usage: python3 testdata/wire.py docs/wire.md
"""

import json
import re
import sys
import uuid

with open(sys.argv[1], encoding="utf-8") as file:
    page = file.read()
doc = {}
exec(re.search(r"```python\n(.*?)```", page, re.S).group(1), doc)
digest = doc["digest"]


class Number(str):
    pass


class Members(list):
    pass


def parse(text):
    def refuse(word):
        raise ValueError(word)

    return json.loads(text.removeprefix("\ufeff"), parse_int=Number, parse_float=Number,
                      parse_constant=refuse, object_pairs_hook=Members)


def inside(text):
    text = re.sub(r'["\\]', r"\\\g<0>", text)
    return re.sub("[\x00-\x1f\ud800-\udfff]", lambda m: f"\\u{ord(m[0]):04x}", text)


def ordered(members):
    return sorted(members, key=lambda member: inside(member[0]).encode())


def write(value):
    if isinstance(value, Number):
        sign, whole, fraction, power = re.fullmatch(r"(-?)(\d+)(?:\.(\d+))?(?:[eE](.+))?", value).groups("")
        digits, power = int(whole + fraction), int(power or 0) - len(fraction)
        if digits == 0:
            return "0"
        while digits % 10 == 0:
            digits, power = digits // 10, power + 1
        return f"{sign}{digits * 10 ** power}" if 0 <= power <= 20 else f"{sign}{digits}e{power}"
    if isinstance(value, str):
        return f'"{inside(value)}"'
    if isinstance(value, Members):
        return "{" + ",".join(f"{write(k)}:{write(v)}" for k, v in ordered(value)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(write, value)) + "]"
    return json.dumps(value)


def pick(value, path, leaves):
    if not path:
        leaves.append(value)
        return write(value)
    if isinstance(value, Members):
        return ";".join(pick(v, path[1:], leaves) for k, v in ordered(value) if inside(k).lower() == path[0].lower())
    if isinstance(value, list):
        return "[" + ",".join(pick(v, path, leaves) for v in value) + "]"
    return ""


def fingerprint(subject, payload, *fields):
    try:
        value, leaves, parts = parse(payload), [], ["fields"]
        for field in sorted(set(fields)):
            parts += [field, pick(value, field.split("."), leaves)]
        if not leaves:
            parts = ["json", write(value)]
    except ValueError:
        parts = ["bytes", payload]
    return "01" + digest("semel/fingerprint/v1", subject, *parts).hex()


def row_id(domain, version=None):
    return lambda *parts: str(uuid.UUID(bytes=digest(domain, *parts)[:16], version=version))


def task_id(consumer, scope, key, hop):
    whole = digest("semel/task/v1", consumer, scope, key, hop)
    return str(uuid.UUID(bytes=digest("semel/prefix/v1", key)[:5] + whole[5:16]))


def task(scope, key, hop):
    return {"Semel-Scope": scope, "Idempotency-Key": key, "Semel-Hop": hop}


rules = {
    "key": doc["derive_key"],
    "child": lambda sender, scope, key, hop, name: doc["child"](task(scope, key, hop), sender, name)["Idempotency-Key"],
    "hop": lambda hop, sender, name: doc["handoff"](task("", "k", hop), sender, name)["Semel-Hop"],
    "json": lambda text: write(parse(text)),
    "fingerprint": fingerprint,
    "task": task_id,
    "aside": row_id("semel/aside/v1"),
    "effect": row_id("semel/effect/v1", 4),
    "undo": row_id("semel/undo/v1", 4),
    "memo": row_id("semel/memo/v1"),
    "likeness": row_id("semel/likeness/v1"),
}

if __name__ == "__main__":
    vectors = json.loads(re.search(r"```json\n(.*?)```", page, re.S).group(1))
    for rule, parts, want in vectors:
        if (got := rules[rule](*parts)) != want:
            sys.exit(f"{rule}{parts} is {got}, and the page says {want}")
    print(len(vectors), "vectors")
