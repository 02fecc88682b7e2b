name: napari-spinetrace
display_name: Spinetrace
visibility: public
categories: [Segmentation, Measurement, Annotation, Image Processing]
contributions:
  commands:
    - id: napari-spinetrace.dock
      title: Open Spinetrace
      python_name: spinetrace.ui.dock:SpinetraceDock
    - id: napari-spinetrace.sample
      title: Open a simulated dendrite
      python_name: spinetrace.ui.contributions:load_sample_layers
    - id: napari-spinetrace.stack
      title: Open simulated z-stacks days apart
      python_name: spinetrace.ui.contributions:load_stack_layers
    - id: napari-spinetrace.synthetic
      title: Open generated synthetic shapes
      python_name: spinetrace.ui.contributions:load_synthetic_layers
    - id: napari-spinetrace.hand
      title: Open generated hand gestures
      python_name: spinetrace.ui.contributions:load_hand_layers
    - id: napari-spinetrace.handwriting
      title: Open generated handwriting
      python_name: spinetrace.ui.contributions:load_handwriting_layers
    - id: napari-spinetrace.project
      title: Open a Spinetrace project
      python_name: spinetrace.ui.project_reader:get_reader
  widgets:
    - command: napari-spinetrace.dock
      display_name: Track spines
  sample_data:
    - command: napari-spinetrace.sample
      key: dendrite
      display_name: Dendrite time series (simulated)
    - command: napari-spinetrace.stack
      key: days
      display_name: Z-stacks days apart (simulated)
    - command: napari-spinetrace.synthetic
      key: synthetic
      display_name: Synthetic shapes (generated, with a prior)
    - command: napari-spinetrace.hand
      key: hand
      display_name: Hand gestures (generated, with a prior)
    - command: napari-spinetrace.handwriting
      key: handwriting
      display_name: Handwriting (generated, with a prior)
  readers:
    - command: napari-spinetrace.project
      filename_patterns: ["*.spinetrace"]
      accepts_directories: false
