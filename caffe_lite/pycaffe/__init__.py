"""The parts of pycaffe beyond nets and solvers, and py-faster-rcnn's modules for scripts."""
