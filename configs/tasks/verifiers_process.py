"""The side of verifiers_bridge.py that runs in verifiers' own Python. Its input and output are lines of JSON.

list: reads the `env` and `select` blocks, and writes {"tasks": [...]} or {"error": ...}.
play: reads the `env` block, and then {"episode", "base_url", "api_key", "task"} or {"episode", "cancel"} until its
      input ends. For each episode it writes {"episode", "reward"} or {"episode", "error"}.
"""

import asyncio
import copy
import json
import os
import sys
from typing import Any, TextIO

sys.path.append(sys.path.pop(0))  # or gsm8k.py beside this file would hide an installed taskset of that name

try:
    import verifiers.v1 as vf
    from verifiers.v1.configs.agent import agent_config_fields
except ModuleNotFoundError as error:
    print(error, file=sys.stderr)
    sys.exit(3)  # verifiers_bridge.NOT_INSTALLED

CHAT_HARNESS = "verifiers_chat_harness"


def _load_environment(settings: dict[str, Any]) -> tuple[vf.Env, str]:
    """The environment, and the name of the role that the policy plays."""
    config = vf.resolve_env_config(_with_local_defaults(settings))
    roles = agent_config_fields(config)
    for name, harness in config.agent_harnesses().items():
        if roles[name].runtime.type == "subprocess" and vf.load_harness(harness).EXECUTES_CODE:
            raise ValueError(f"The harness {harness.id} runs the model's code. Set env.{name}.runtime to a container")
    policies = [name for name, role in roles.items() if role.client is None]
    if len(policies) != 1:
        raise ValueError(f"The policy plays one role. Give all but one of {', '.join(roles)} a client")
    return vf.load_environment(config), policies[0]


def _with_local_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    """verifiers' own defaults give the model a shell in a rented sandbox. These are a plain chat on this machine."""
    config, settings = vf.resolve_env_config(copy.deepcopy(settings)), copy.deepcopy(settings)
    for name, role in agent_config_fields(config).items():
        given = settings.setdefault(name, {})
        if role.runtime == vf.PrimeConfig():
            given.setdefault("runtime", {"type": "subprocess"})
        if role.harness is None and vf.default_harness_id(config.taskset.id) == "bash":
            given["harness"] = {"id": CHAT_HARNESS}
    return settings


def _list_tasks(settings: dict[str, Any], select: dict[str, Any]) -> dict[str, Any]:
    try:
        taskset = _load_environment(settings)[0].taskset.select(vf.SelectConfig(**select))
    except (ValueError, ImportError) as error:
        print(error, file=sys.stderr)  # in full, since the trainer shows only an excerpt
        return {"error": str(error)}
    if not taskset.bounded:
        return {"error": "The taskset is endless, so set select.limit"}
    tasks = [task.data.model_dump_json() for task in taskset]
    return {"tasks": tasks} if tasks else {"error": "No task is selected"}


async def _play(environment: vf.Env, policy: str, request: dict[str, Any]) -> float:
    task_type = environment.taskset.task_type()
    task = task_type(task_type.data_type().model_validate_json(request["task"]), environment.config.taskset.task)
    # verifiers takes a key only from a variable. Its programs inherit no variable with API_KEY in its name.
    variable = f"POLICY_API_KEY_{request['episode']}"
    context = vf.ModelContext("policy", vf.EvalClientConfig(base_url=request["base_url"], api_key_var=variable))
    os.environ[variable] = request["api_key"]
    try:
        episode = await environment.run_episode(task, context)
    finally:
        del os.environ[variable]
    if not episode.ok:
        errors = [*(error for trace in episode.traces for error in trace.errors), *episode.errors]
        raise RuntimeError("; ".join(f"{error.type}: {error.message}" for error in errors))
    rewards = [trace.reward for trace in episode.traces if trace.agent.name == policy]
    if len(rewards) != 1:
        raise RuntimeError(f"The role {policy} ran {len(rewards)} times, but an episode has one reward")
    return rewards[0]


async def _serve(settings: dict[str, Any], output: TextIO) -> None:
    environment, policy = _load_environment(settings)
    playing: dict[int, asyncio.Task[None]] = {}

    async def answer(request: dict[str, Any]) -> None:
        reply = {"episode": request["episode"]}
        try:
            reply["reward"] = await _play(environment, policy, request)
        except Exception as error:
            reply["error"] = str(error) or repr(error)
        finally:
            del playing[request["episode"]]
        print(json.dumps(reply), file=output, flush=True)

    async with environment.serving():
        # The shared proxy keeps a client for every key for ever. Without it, each episode has a proxy of its own.
        environment._interception = None
        while line := await asyncio.to_thread(sys.stdin.readline):
            request = json.loads(line)
            if "cancel" not in request:
                playing[request["episode"]] = asyncio.create_task(answer(request))
            elif request["episode"] in playing:
                playing[request["episode"]].cancel()
        for task in playing.values():
            task.cancel()
        await asyncio.gather(*playing.values(), return_exceptions=True)


def main(mode: str) -> None:
    output = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what an environment prints must not mix with the replies
    settings = json.loads(sys.stdin.readline())
    if mode == "list":
        print(json.dumps(_list_tasks(settings, json.loads(sys.stdin.readline()))), file=output, flush=True)
    else:
        asyncio.run(_serve(settings, output))


if __name__ == "__main__":
    main(sys.argv[1])
