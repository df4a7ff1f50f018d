from pprint import pprint

from . import info

pprint(info(), sort_dicts=False)
