"""An invented vendor's extension of torch, on the Python PrivateUse1 backend. No part of ds-accel.

Acme's memory is the host's, so it runs anywhere. It refuses what real devices refuse: host tensors
among its own, float64, and ReduceOp.AVG.
"""

from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from torch_acme import collectives, driver, operators

_setup_privateuseone_for_python_backend("acme", driver)
operators.register()
collectives.register()
