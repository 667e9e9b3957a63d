# Everything that the build and its tests need, for users without root:
#   conda env create -f environment.yml && conda activate backspool && make demo
name: backspool
channels: [conda-forge]
dependencies:
  - cxx-compiler
  - cmake>=3.25
  - make
  - ninja
  - pkg-config
  - ccache
  - libhwy
  - yaml-cpp
  - fmt
  - nlohmann_json
  - pcre2
  - libutf8proc
  - xxhash
  - libcurl
  - openssl
  - zlib
  - libarchive
  - libboost-headers
  - libparquet
  - gtest
  - gmock
  - pytest
