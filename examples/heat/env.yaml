resource_registry:
  Example::Master: master.yaml

parameter_defaults:
  flavor: m1.small
  workers_per_rack: 1
