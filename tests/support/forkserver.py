"""Child processes forked from a server that has already imported the expensive modules."""

import multiprocessing
from multiprocessing import forkserver


def get_forkserver_context(preloaded_modules):
    """Return a multiprocessing context whose server has imported `preloaded_modules`.

    A process has one server, which ignores a new list once it runs. Restarting it makes the
    children independent of which tests this worker ran earlier. There is no public call for that.
    """
    context, server = multiprocessing.get_context("forkserver"), forkserver._forkserver
    if server._preload_modules != preloaded_modules:
        server._stop()
        context.set_forkserver_preload(preloaded_modules)
    return context
