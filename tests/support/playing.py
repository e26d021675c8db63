"""An episode without an engine: the test writes the model's turns."""

import numpy as np

import train_grpo


class Play:
    QUESTION = {"role": "user", "content": "What is 2 + 3?"}

    def __init__(self, config, end):
        self.config, self.end, self.files = config, end, train_grpo.ModelFiles(config.model)
        self.dialogues = train_grpo.Dialogues(config, self.files)
        self.begin()

    def begin(self, draw=0, answer=0, tools=()):
        text, token_ids = self.files._with_tools(tools).render([self.QUESTION], None, self.config.data)
        prompt = train_grpo.Prompt("rows", 1, [self.QUESTION], text, np.array(token_ids), {"answer": answer})
        prompt.tool_schemas = tools
        self.sample = train_grpo.Sample.start(prompt, draw, 0)

    def say(self, text, end=None):
        """Returns the last message."""
        sample, token_ids = self.sample, self.files.encode(text + (self.end if end is None else end))
        sample.extend(token_ids, [-1.0] * len(token_ids), 0)
        sample.completion, sample.finish_reason = self.files._decode_turn(token_ids), "length" if end == "" else "stop"
        self.dialogues.ask(sample, self.config.generation.max_new_tokens)
        sample.episode.reply.result().apply(sample, 0)
        return sample.dialogue.messages[-1]

    @property
    def text(self):
        return self.files.tokenizer.decode(self.sample.token_ids)

    def rendered(self, *messages, tools=None):
        return self.files.tokenizer.apply_chat_template(
            [self.QUESTION, *messages], tools=tools, tokenize=False, add_generation_prompt=True
        )
