"""The text on which a command compares a model with its original."""

SENTENCES = (
    "The ferry leaves at a quarter past nine, unless the wind has turned by then.",
    "How do I move my photos to a new phone?",
    "Bread rises because yeast turns sugar into gas, and the gluten in the dough keeps that gas from escaping.",
    "In 1987 the town had 4,312 people, two schools and one rather unreliable clock.",
    "She read the letter twice. Then she folded it, put it in her coat, and walked back to the station.",
    "Thanks!",
)
UNUSUAL_TEXTS = (
    "",
    "  Spaces,\ta tab, CAPITALS and\na new line. ",
    "Der Zug nach Köln fällt heute aus. Завтра будет снег. 明天会下雪。 🚂",
    " ".join(SENTENCES * 6),  # It is over the limit of most encoders.
)
