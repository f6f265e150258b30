from ops_common._replay import launch as launch
