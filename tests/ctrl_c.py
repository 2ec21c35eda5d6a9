"""For programs that are sent a Ctrl-C. Importing it makes sure that the signal takes effect.

Python drops a `KeyboardInterrupt` that lands in a finalizer, or in a callback of the garbage
collector such as JAX's. A user would then press the keys again, and so does this.
"""

import signal
import sys
import threading


def _press_again(dropped):
    is_exiting = not threading.main_thread().is_alive()
    if isinstance(dropped.exc_value, KeyboardInterrupt) and not is_exiting:
        signal.setitimer(signal.ITIMER_REAL, 0.05)
    else:
        sys.__unraisablehook__(dropped)


signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
signal.signal(signal.SIGALRM, signal.default_int_handler)
sys.unraisablehook = _press_again
