import time


def wait_until(condition, timeout_s=90, what=None, interval_s=0.05):
    """Return the condition's first true value."""
    began_s = time.monotonic()
    while not (value := condition()):
        waited_s = time.monotonic() - began_s
        assert waited_s < timeout_s, f"timed out waiting for {what or condition}"
        # A long wait asks less often, which leaves the cores to whatever it is waiting for.
        time.sleep(max(interval_s, min(waited_s / 20, 0.25)))
    return value
