"""Hooks that make things happen at a chosen iteration."""

import os
import signal
import time

import dingen


@dingen.HOOK_REGISTRY.register("mishap")
class Mishap(dingen.Hook):
    """Sends a signal, raises, stops the run or spoils the weights."""

    class Config(dingen.Hook.Config):
        at: int = 0
        """The iteration."""
        what: str = "SIGINT"
        """A signal's name, raise, stop, hang or nan."""

    only_watches = True

    def after_step(self, training):
        if training.train_iter != self.config.at:
            return
        if self.config.what == "raise":
            raise RuntimeError("the hook broke")
        if self.config.what == "stop":
            training.stop("enough")
        elif self.config.what == "hang":
            time.sleep(600)
        elif self.config.what == "nan":
            for parameter in training.policy.parameters():
                parameter.data.fill_(float("nan"))
        else:
            os.kill(os.getpid(), signal.Signals[self.config.what])


@dingen.HOOK_REGISTRY.register("counter")
class Counter(dingen.Hook):
    """Counts iterations, across resumptions."""

    count = 0

    def after_step(self, training):
        self.count += 1
        training.log("count", self.count)

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]
