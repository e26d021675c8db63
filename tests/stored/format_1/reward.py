def parity(completion_ids, **_):
    return [float(sum(ids) % 2) for ids in completion_ids]
