"""A verifiers taskset whose tool keeps a state for each episode, and whose reward reads it."""

import verifiers.v1 as vf

__all__ = ["CountingTaskset"]


class Total(vf.State):
    total: int = 0


class Counter(vf.Toolset[vf.SharedToolsetConfig, Total]):
    TOOL_PREFIX = "counter"

    @vf.tool
    def add(self, amount: int) -> str:
        """Add to the total."""
        self.state.total += amount
        return f"Total {self.state.total}"


class CountingTask(vf.Task[vf.TaskData, Total]):
    @vf.reward(weight=0.5)
    async def total(self, trace: vf.Trace) -> float:
        if trace.last_reply == "Fail":
            raise ValueError("the grader is broken")
        return float(trace.state.total)


class CountingTaskset(vf.Taskset[CountingTask, vf.TasksetConfig]):
    @classmethod
    def toolsets(cls, config):
        return [Counter(vf.SharedToolsetConfig())]

    def load(self):
        print("This must not reach the bridge's pipe.")
        return [CountingTask(vf.TaskData(prompt="Count."), self.config.task)]


if __name__ == "__main__":
    Counter.run()
