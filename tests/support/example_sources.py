"""Generated sources that tests load by path."""

import uuid


def counting(index, seed):
    return {"prompt": f"Say {seed % 1000}", "answer": index, "seed": seed}


def unseeded(index, seed):
    return counting(index, uuid.uuid4().int)


def greeting(index, seed, name):
    return {"prompt": f"Greet {name}", "answer": index}


def at_times_long(index, seed):
    return counting(index, seed) | ({"prompt": "long " * 50} if index >= 256 and seed % 2 else {})


def long_from_300(index, seed):
    return counting(index, seed) | ({"prompt": "long " * 50} if index >= 300 else {})


def broken_at_300(index, seed):
    return counting(index, seed) | {"share": 1 / (300 - index)}


def without_a_seed(index):
    return counting(index, 0)
