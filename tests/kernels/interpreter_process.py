"""What runs in the Triton interpreter's process. That imports it by name, and several files are named `conftest`."""

import os
import pickle


def switch_interpreter_on():
    os.environ["TRITON_INTERPRET"] = "1"


def call_pickled(pickled):
    function, args, kwargs = pickle.loads(pickled)
    return pickle.dumps(function(*args, **kwargs))
