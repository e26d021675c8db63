"""Serve a model with plain vLLM, and score its reply with plain transformers."""

import json
import sys

import oracle
import transformers
from launching import SUPPORT, execute


def served_reply(folder, options, env):
    """The greedy reply to a greeting, and the oracle's logprobs over the vocabulary at each of its tokens."""
    result = execute(sys.executable, SUPPORT / "serve_model.py", folder, "Hello", json.dumps(options), env=env)
    assert result.returncode == 0, result.stdout[-4000:]
    reply = json.loads(result.stdout.rpartition("ids ")[2].splitlines()[0])
    prompt = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        [{"role": "user", "content": "Hello"}], add_generation_prompt=True, return_dict=False
    )
    logprobs, _ = oracle.distributions(oracle.load_model(folder), [{"prompt_ids": prompt, "completion_ids": reply}], 1)
    return reply, logprobs
