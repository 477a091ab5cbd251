"""`reaper.py NAME VALUE`: once its input ends, it ends the processes that have this variable.

Ray leaves some behind when its driver is killed.
"""

import sys

import psutil

if __name__ == "__main__":
    name, value = sys.argv[1:]
    sys.stdin.readline()
    for _ in range(3):  # One may start another meanwhile.
        marked = [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get(name) == value
        ]
        for process in marked:
            try:
                process.kill()
            except psutil.Error:
                continue
        if not marked:
            break
        psutil.wait_procs(marked, timeout=0.5)
