from importlib.util import find_spec

# torch is an optional extra. CI always installs it.
collect_ignore_glob = [] if find_spec("torch") else ["*.py"]
