"""Where the first release had `Learner`."""

from relora.compat import Learner, build_learner, held_out_loss, prepare_loss

__all__ = ["Learner", "build_learner", "held_out_loss", "prepare_loss"]
