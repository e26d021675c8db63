"""A data.map in a file that no reward imports."""


class Wrapped:
    def __init__(self, value):
        self.value = value


def wrap_answer(row):
    return {"wrapped": Wrapped(row["answer"])}


def add_a_lambda(row):
    return {"check": lambda text: str(row["answer"]) in text}
