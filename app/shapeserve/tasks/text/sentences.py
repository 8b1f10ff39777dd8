"""Texts of several kinds and lengths, to try a model on when there is no data."""

from shapeserve.tasks.text.options import Task
from shapeserve.tasks.text.tokenizer import Text

SENTENCES = (
    "The ferry left an hour late, so we missed the last train to the coast.",
    "The committee met on Tuesday to review the budget. Its members agreed that the roof of the "
    "school must be repaired before winter, but they could not agree on who should pay for it.",
    "how long to boil an egg",
    "I loved this film! The acting was superb, and the ending took me by surprise.",
    "Shares fell 3.4% after the company cut its forecast for 2027.",
    "thanks",
    "The battery died after two days, and nobody in support would answer my emails.",
    "Plants use sunlight to turn water and carbon dioxide into sugar, and give off oxygen.",
    "reset my password",
    "A dog is running across a field with a stick in its mouth.",
    "Error 404: the file /var/log/app.txt could not be found.",
    "Wo ist der nächste Bahnhof?",
    "Take one tablet twice a day with food. Ask a doctor if the pain lasts for more than a week.",
    "Who won the match last night?",
    "The tenant shall give thirty days' notice in writing before the end of the lease.",
    "cheap hotels near the airport",
    "She opened the door, looked at the empty room, and quietly began to laugh.",
    "def total(items): return sum(item.price for item in items)",
    "Le musée est fermé le lundi.",
    "Heavy rain is expected in the north on Friday, with a risk of flooding near the rivers.",
    "no",
    "Rome grew from a small town on the Tiber into an empire that ruled the whole Mediterranean.",
    "Could you send me the slides before tomorrow's meeting?",
    "What a waste of money. It broke the first time that I used it.",
)


def sample_texts(task: Task) -> list[Text]:
    if task != "rerank":
        return [*SENTENCES]
    # Half of the queries are about their document.
    queries = (SENTENCES[at - at % 2] for at in range(len(SENTENCES)))
    return [(" ".join(q.split()[:5]), text) for q, text in zip(queries, SENTENCES, strict=True)]
