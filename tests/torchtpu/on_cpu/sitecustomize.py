"""Makes TorchTPU find one chip, in every Python process that has this folder on its PYTHONPATH.

TorchTPU looks for chips on the PCI bus as torch is imported. Nothing else of it is changed.
"""

import sys
from importlib.machinery import PathFinder


class OneChip:
    def find_spec(self, name, path, target=None):
        if name != "torch_tpu._internal.utils.hardware":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def exec_module(module):
            execute(module)
            module._scan_pci_tpus = lambda: (1, {1: "1,1,1"})

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, OneChip())
