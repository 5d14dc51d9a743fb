"""Keep a process from outliving the one that started it."""

import os
import threading
import time


def end_with(parent: int) -> None:
    """Make this process exit within seconds of the process `parent`, even if that one is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
