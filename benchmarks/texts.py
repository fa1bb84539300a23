"""Real text for the workloads that speculation can help with, or cannot."""

STORY = """The harbour at Velm freezes early, and by November the fishing boats have been hauled up the slip and \
covered with canvas. The men who work them spend the winter mending nets in the long shed behind the church, where a \
stove burns from dawn untill well after dark. Children are sent down with bread at noon and usually stay to listen. \
Nobody remembers when the custom began, but on the first clear night of January the whole village walks out on the ice \
as far as the lighthouse, carrying lanterns, and the oldest skipper reads out the names of every boat that has sailed \
from teh harbour. It takes about twenty minutes. Afterwards there is soup."""

NOTICE = """Residents are reminded that the water supply to the upper floors will be shut off on Tuesday between nine \
and three while the main valve is replaced. Please fill a kettle and a few bottles the night before. The lifts will \
run as usual, but the laundry room will be closed untill Wednesday morning. If you expect a delivery during those \
hours, tell the caretaker, who will sign for it and keep it in the office. When the water comes back it may be brown \
for a minute or two, so let the cold tap run before you use teh washing machine. We are sorry for the trouble."""

CODE = """def summarise(rows):
    res = {}
    for row in rows:
        name = row["customer"].strip().lower()
        if name not in res:
            res[name] = {"orders": 0, "total": 0.0, "latest": None}
        res[name]["orders"] += 1
        res[name]["total"] += row["price"] * row["quantity"]
        if res[name]["latest"] is None or row["date"] > res[name]["latest"]:
            res[name]["latest"] = row["date"]
    return sorted(res.items(), key=lambda item: item[1]["total"], reverse=True)"""

# (the instruction, the text). The answer is begun for the model, since a small one may otherwise only describe it.
EDITS = [
    ("Fix the typos in this text, and change nothing else.", STORY),
    ("Rename the variable res to totals, and change nothing else.", CODE),
    ("Fix the typos in this notice, and change nothing else.", NOTICE),
]

QUESTIONS = [
    "Write a long story about a lighthouse keeper who finds something in the sea.",
    "Explain in detail how a refrigerator works, and why it warms the kitchen.",
    "Describe at length what a visitor should see during a week in Portugal.",
]
