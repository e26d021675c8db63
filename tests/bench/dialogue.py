"""One dialogue of three turns, as a class and as an agent, to time the one against the other."""

from openai import AsyncOpenAI

TURNS = 3
REPLY = "Go on."


class Dialogue:
    def __init__(self, row):
        self.turns = 0

    def step(self, message):
        self.turns += 1
        return REPLY if self.turns < TURNS else 0.0


async def agent(base_url, api_key, prompt):
    """It builds a client for each episode, as most agents do."""
    messages = [{"role": "user", "content": prompt}]
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        for _ in range(TURNS):
            response = await client.chat.completions.create(model="policy", messages=messages)
            messages += [response.choices[0].message, {"role": "user", "content": REPLY}]
    return 0.0
