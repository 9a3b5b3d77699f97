import argparse
import threading
from contextlib import ExitStack, contextmanager

import pytest

from contreg_d2.commands import serve
from contreg_d2.runtime import Inspector
from contreg_d2.runtime.station import command
from tests.runtime.station.line import BUNDLE, Client


@pytest.fixture
def watched(tmp_path):
    (tmp_path / "incoming").mkdir()
    return tmp_path / "incoming"


@pytest.fixture
def start(tmp_path):
    """Starts a station in this process, and gives its client. `client.stop()` ends it early."""

    @contextmanager
    def running(flags, load):
        parser = argparse.ArgumentParser()
        serve.add_arguments(parser)
        usual = ["--weights", BUNDLE, "--output", tmp_path / "station", "--port", 0, "--timeout", 60]
        args = parser.parse_args([*map(str, [*usual, "--settle", 0.05, *flags])])
        with command.serving(args, load) as (server, listener):
            thread = threading.Thread(target=server.run, args=[[listener]])
            port = listener.getsockname()[1]
            thread.start()
            try:
                yield Client(port, args.output)
            finally:
                server.should_exit = True
                thread.join()

    with ExitStack() as all_stations:

        def start(*flags, load=Inspector):
            own = all_stations.enter_context(ExitStack())
            client = own.enter_context(running(flags, load))
            client.stop = own.close
            return client

        yield start
