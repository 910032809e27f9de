"""A stand-in for Hugging Face's `spaces` 0.51, which cannot be imported beside a torch without CUDA.

As there: the caller is the X-IP-Token of Gradio's current request; refusals are `gr.Error`s told apart by title; and
the function runs on a new thread of a forked daemon that outlives the call, with arguments and results pickled.
The GPU is the CPU, for a second. A caller's token is the number of seconds that they have left.
"""

import dataclasses
import multiprocessing
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil

gr = sys.modules["gradio"]
if not hasattr(gr, "Blocks"):  # Gradio's own import of the real one fails too
    raise ImportError

from gradio.context import LocalContext  # noqa: E402

functions, _launch = [], gr.Blocks.launch


def _report_and_launch(*arguments, **options):
    print("GPU functions at launch:", len(functions), flush=True)
    gr.Blocks.launch = _launch
    return _launch(*arguments, **options)


gr.Blocks.launch = _report_and_launch


def GPU(*, duration):
    def wrap(task):
        functions.append(task)
        pipes = []

        def call(burst):
            _charge(duration)
            if not pipes:
                pipes.extend(multiprocessing.Pipe())
                arguments = task, pipes[1], LocalContext.request.get().url.port
                multiprocessing.get_context("fork").Process(target=_work, args=arguments, daemon=True).start()
            pipes[0].send(burst)
            result = pipes[0].recv()
            if isinstance(result, gr.Error):
                raise result
            return result

        return call

    return wrap


def _charge(duration):
    request = LocalContext.request.get(None)
    left = request and request.headers.get("x-ip-token")
    if not left:
        raise _error("ZeroGPU quota exceeded", "No GPU was available after 60s. Try re-running outside of examples")
    if int(left) < duration:
        quota = f"You have exceeded your ZeroGPU quota ({duration}s requested vs. {left}s left). Try again in 7:00:00. "
        raise _error("ZeroGPU quota exceeded", quota)


def _work(task, pipe, server_port):
    # As the real one does, or a browser would wait on connections that the server has closed.
    for connection in psutil.Process().net_connections("tcp"):
        if connection.laddr.port == server_port:
            os.close(connection.fd)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the real one too ends quietly
    while True:
        burst = dataclasses.replace(pipe.recv(), device="cpu", seconds=1)
        with ThreadPoolExecutor() as thread:
            work = thread.submit(task, burst)
        error = work.exception()
        if error and not isinstance(error, gr.Error):
            error = _error("ZeroGPU worker error", type(error).__name__)
        pipe.send(error or work.result())


def _error(title, message):
    return gr.Error(message, title=title, print_exception=False)
