/* A stand-in for the NDK's calls that list NNAPI devices. */
#include <stdint.h>

typedef struct { const char *name, *version; int32_t type; int64_t level; } Device;
static const Device devices[] = {
    {"nnapi-reference", "1", 2, 31}, {"maker-dsp", "2.7", 4, 1000006}, {"maker-gpu", 0, 3, 29}};

int ANeuralNetworks_getDeviceCount(uint32_t *count) { return *count = 4, 0; }
int ANeuralNetworks_getDevice(uint32_t index, const Device **device) {
  return index < 3 ? (*device = &devices[index], 0) : 4;
}
int ANeuralNetworksDevice_getName(const Device *d, const char **name) { return *name = d->name, 0; }
int ANeuralNetworksDevice_getType(const Device *d, int32_t *type) { return *type = d->type, 0; }
int ANeuralNetworksDevice_getVersion(const Device *d, const char **version) {
  return d->version ? (*version = d->version, 0) : 5;
}
int ANeuralNetworksDevice_getFeatureLevel(const Device *d, int64_t *level) {
  return *level = d->level, 0;
}
