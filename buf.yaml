version: v2
modules:
  - path: proto
  - path: internal
    lint:
      use: [BASIC]
      except: [PACKAGE_DIRECTORY_MATCH]
  - path: examples
    lint:
      use: [BASIC]
      except: [PACKAGE_DIRECTORY_MATCH]
lint:
  use: [STANDARD, COMMENTS]
