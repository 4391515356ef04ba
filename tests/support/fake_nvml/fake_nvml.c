/* A stand-in for libnvidia-ml.so.1, for black-box tests on Linux without a GPU.
 *
 *     gcc -shared -fPIC -o libnvidia-ml.so.1 fake_nvml.c
 *
 * fake_gpu.build() does that, and adds a NOT_SUPPORTED stub for every other
 * symbol that the installed pynvml names.
 *
 * The file $FAKE_NVML_STATE is read again on every call. One record per line;
 * any other line is skipped; GPUs get NVML indices in the order listed:
 *
 *     init <error returned by nvmlInit>
 *     pid_offset <added to the reported pid of each allocation>
 *     one_pid <reported for every allocation, if not 0>
 *     gpu <uuid> <pci> <total MiB> <reserved MiB> <compute mode> <error>
 *         <memory unsupported> <process memory unknown> <speed> <name ...>
 *     mig <parent's uuid> <uuid> <MiB>   an instance; after all gpu records
 *     xid <gpu uuid> <number>      each is delivered once, as an event
 *     hang                         every call blocks while this line is there
 *     proc <gpu uuid> <pid> <MiB> <compute|graphics|mps>
 *
 * Each file $FAKE_NVML_ALLOCS/<pid>.<gpu uuid> holds a number of MiB, and counts
 * as a compute process while that pid is alive and not a zombie. A second number
 * is the process's start time, which tells it from a later one with the same pid.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

typedef unsigned long long u64;
typedef const char *Handle; /* a row of `handles`: names a UUID, not an index */

enum { OK, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED, NO_PERMISSION, NOT_FOUND = 6,
       INSUFFICIENT_SIZE, DRIVER_NOT_LOADED = 9, TIMEOUT, GPU_IS_LOST = 15, LIB_MISMATCH = 18,
       STRUCT_MISMATCH = 25, UNKNOWN = 999 };
enum { MAX_GPUS = 64, MAX_HANDLES = 1024, TEXT = 96, MIB = 1 << 20, WATTS = 100 };

/* Layouts fixed by the NVML ABI. */
typedef struct { u64 total, free, used; } Memory;
typedef struct { unsigned version; u64 total, reserved, free, used; } Memory2;
typedef struct { unsigned pid; u64 bytes; unsigned gpu_instance, compute_instance; } Process;
typedef struct { char legacy[16]; unsigned domain, bus, device, id, subsystem; char text[32]; } Pci;
typedef struct { unsigned version, sensor; int celsius; } Temperature;

typedef struct {
    char uuid[TEXT], pci[32], name[TEXT];
    u64 total, reserved;
    int index, mode, error, no_memory, no_process_memory;
    int is_instance, instance, instances; /* MIG: an instance has its parent's index */
} Gpu;
typedef struct { Handle device; u64 type, data; unsigned gpu_instance, compute_instance; } Event;
typedef struct {
    int init_error, count, instances; /* the instances follow the `count` GPUs */
    unsigned pid_offset;
    Gpu gpus[MAX_GPUS];
} State;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static char handles[MAX_HANDLES][TEXT];
static _Atomic int handle_count, init_count;

#define TRY(call) do { int rc_ = (call); if (rc_) return rc_; } while (0)
#define NEED(condition) do { if (!(condition)) return INVALID_ARGUMENT; } while (0)
#define DEVICE(handle) Gpu g; TRY(device(handle, &g))

/* ---- state ---- */

static FILE *open_state(void) {
    const char *path = getenv("FAKE_NVML_STATE");
    return path ? fopen(path, "re") : NULL;
}

static int load(State *s) {
    FILE *f = open_state();
    if (!f) return DRIVER_NOT_LOADED;
    memset(s, 0, sizeof *s);
    for (char line[512]; fgets(line, sizeof line, f);) {
        Gpu g = {.index = s->count};
        if (!strcmp(line, "hang\n")) {
            fclose(f);
            usleep(20000);
            if (!(f = open_state())) return DRIVER_NOT_LOADED;
            memset(s, 0, sizeof *s);
            continue;
        }
        sscanf(line, "init %d", &s->init_error);
        sscanf(line, "pid_offset %u", &s->pid_offset);
        if (s->count < MAX_GPUS &&
            sscanf(line, "gpu %95s %31s %llu %llu %d %d %d %d %*d %95[^\n]", g.uuid, g.pci, &g.total,
                   &g.reserved, &g.mode, &g.error, &g.no_memory, &g.no_process_memory, g.name) == 9)
            s->gpus[s->count++] = g;
        char parent[TEXT];
        if (s->count + s->instances == MAX_GPUS ||
            sscanf(line, "mig %95s %95s %llu", parent, g.uuid, &g.total) != 3)
            continue;
        for (Gpu *p = s->gpus; p < s->gpus + s->count; p++) {
            if (strcmp(p->uuid, parent)) continue;
            snprintf(g.name, TEXT, "%.60s MIG %llumb", p->name, g.total);
            g.index = p->index, g.error = p->error, g.no_process_memory = p->no_process_memory;
            g.is_instance = 1, g.instance = p->instances++;
            s->gpus[s->count + s->instances++] = g;
        }
    }
    fclose(f);
    return OK;
}

static int ready(State *s) { return init_count ? load(s) : UNINITIALIZED; }

static int is_handle(Handle h) {
    for (int i = 0; i < handle_count; i++)
        if (h == handles[i]) return 1;
    return 0;
}

static int handle_for(const Gpu *g, Handle *out) {
    NEED(out);
    TRY(g->error);
    pthread_mutex_lock(&mutex);
    int i = 0;
    while (i < handle_count && strcmp(handles[i], g->uuid)) i++;
    if (i == handle_count && i < MAX_HANDLES) {
        strcpy(handles[i], g->uuid);
        handle_count++;
    }
    pthread_mutex_unlock(&mutex);
    if (i == MAX_HANDLES) return UNKNOWN;
    *out = handles[i];
    return OK;
}

static int device(Handle h, Gpu *out) {
    State s;
    TRY(ready(&s));
    NEED(is_handle(h));
    for (int i = 0; i < s.count + s.instances; i++)
        if (!strcmp(s.gpus[i].uuid, h)) return (*out = s.gpus[i]).error;
    return GPU_IS_LOST; /* it was taken out of the state file */
}

/* ---- processes ---- */

/* In clock ticks since boot, or 0 if the process has ended. */
static u64 start_time(unsigned pid) {
    char path[32], stat[1024] = "";
    snprintf(path, sizeof path, "/proc/%u/stat", pid);
    FILE *f = fopen(path, "re");
    if (!f) return 0;
    size_t n = fread(stat, 1, sizeof stat - 1, f);
    fclose(f);
    const char *end = n ? strrchr(stat, ')') : NULL;
    if (!end || !end[1] || strchr("ZX", end[2])) return 0;
    for (int field = 2; end && field < 22; field++) end = strchr(end + 1, ' ');
    return end ? strtoull(end, NULL, 10) : 0;
}

typedef struct { Process *rows; unsigned room, count; u64 mib; } Tally;

static void add(Tally *t, const Gpu *g, unsigned pid, u64 mib) {
    if (t->count < t->room)
        t->rows[t->count] = (Process){pid, g->no_process_memory ? ~0ULL : mib * MIB, ~0U, ~0U};
    t->count++;
    t->mib += mib;
}

/* Count the processes on g of one kind (NULL: all), filling up to `room` rows. */
static Tally scan(const Gpu *g, const char *kind, Process *rows, unsigned room) {
    Tally t = {rows, rows ? room : 0, 0, 0};
    char line[512], uuid[TEXT], is[16];
    unsigned pid, offset = 0, one_pid = 0;
    u64 mib;
    FILE *f = open_state();
    while (f && fgets(line, sizeof line, f)) {
        sscanf(line, "pid_offset %u", &offset);
        sscanf(line, "one_pid %u", &one_pid);
        if (sscanf(line, "proc %95s %u %llu %15s", uuid, &pid, &mib, is) == 4 &&
            !strcmp(uuid, g->uuid) && (!kind || !strcmp(kind, is)))
            add(&t, g, pid, mib);
    }
    if (f) fclose(f);

    const char *folder = getenv("FAKE_NVML_ALLOCS");
    DIR *dir = folder && (!kind || !strcmp(kind, "compute")) ? opendir(folder) : NULL;
    for (struct dirent *e; dir && (e = readdir(dir));) {
        char path[4400];
        if (sscanf(e->d_name, "%u.%95s", &pid, uuid) != 2 || strcmp(uuid, g->uuid)) continue;
        u64 started = start_time(pid), recorded = started;
        if (!started) continue;
        snprintf(path, sizeof path, "%s/%s", folder, e->d_name);
        if (!(f = fopen(path, "re"))) continue;
        if (fscanf(f, "%llu %llu", &mib, &recorded) >= 1 && recorded == started)
            add(&t, g, one_pid ? one_pid : pid + offset, mib);
        fclose(f);
    }
    if (dir) closedir(dir);
    return t;
}

static int processes(Handle h, const char *kind, unsigned *count, Process *rows) {
    DEVICE(h);
    NEED(count);
    if (g.instances) return NO_PERMISSION;
    Tally t = scan(&g, kind, rows, *count);
    *count = t.count;
    return t.count > t.room ? INSUFFICIENT_SIZE : OK;
}

#define PROCESSES(name, kind) \
    int name##_v2(Handle h, unsigned *n, Process *p) { return processes(h, kind, n, p); } \
    int name##_v3(Handle h, unsigned *n, Process *p) { return processes(h, kind, n, p); }
PROCESSES(nvmlDeviceGetComputeRunningProcesses, "compute")
PROCESSES(nvmlDeviceGetGraphicsRunningProcesses, "graphics")
PROCESSES(nvmlDeviceGetMPSComputeRunningProcesses, "mps")

/* ---- library and system ---- */

int nvmlInitWithFlags(unsigned flags) {
    State s;
    (void)flags;
    TRY(load(&s));
    TRY(s.init_error);
    init_count++;
    return OK;
}
int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
int nvmlInit(void) { return nvmlInitWithFlags(0); }

int nvmlShutdown(void) {
    pthread_mutex_lock(&mutex);
    int rc = init_count ? OK : UNINITIALIZED;
    if (rc == OK) init_count--;
    pthread_mutex_unlock(&mutex);
    return rc;
}

const char *nvmlErrorString(int code) {
    switch (code) {
    case OK: return "Success";
    case UNINITIALIZED: return "Uninitialized";
    case INVALID_ARGUMENT: return "Invalid Argument";
    case NOT_SUPPORTED: return "Not Supported";
    case NO_PERMISSION: return "Insufficient Permissions";
    case NOT_FOUND: return "Not Found";
    case INSUFFICIENT_SIZE: return "Insufficient Size";
    case DRIVER_NOT_LOADED: return "Driver Not Loaded";
    case GPU_IS_LOST: return "GPU is lost";
    case LIB_MISMATCH: return "Driver/library version mismatch";
    case STRUCT_MISMATCH: return "Argument version mismatch";
    default: return "Unknown Error";
    }
}

static int text(const char *value, char *out, unsigned size) {
    if (!init_count) return UNINITIALIZED;
    NEED(out);
    if (strlen(value) >= size) return INSUFFICIENT_SIZE;
    strcpy(out, value);
    return OK;
}

int nvmlSystemGetDriverVersion(char *out, unsigned n) { return text("580.65.06", out, n); }
int nvmlSystemGetNVMLVersion(char *out, unsigned n) { return text("13.580.65.06", out, n); }
int nvmlSystemGetCudaDriverVersion(int *out) { NEED(out); *out = 13000; return OK; }
int nvmlSystemGetCudaDriverVersion_v2(int *out) { return nvmlSystemGetCudaDriverVersion(out); }

int nvmlSystemGetProcessName(unsigned pid, char *out, unsigned size) {
    char path[32], name[4096] = "";
    snprintf(path, sizeof path, "/proc/%u/exe", pid);
    return readlink(path, name, sizeof name - 1) < 0 ? NOT_FOUND : text(name, out, size);
}

/* Every generated stub comes here; `first` is only compared, never followed. */
int fake_nvml_unsupported(Handle first) {
    if (!init_count) return UNINITIALIZED;
    if (is_handle(first)) { DEVICE(first); }
    return NOT_SUPPORTED;
}

/* ---- Xid events ---- */

int nvmlEventSetCreate(void **set) { NEED(set); *set = handles; return OK; }
int nvmlDeviceRegisterEvents(Handle h, u64 types, void *set) { DEVICE(h); NEED(types && set); return OK; }

int nvmlEventSetWait_v2(void *set, Event *out, unsigned milliseconds) {
    static int delivered;
    char line[512];
    Gpu g = {0};
    u64 xid;
    int seen = 0, found = 0;
    (void)milliseconds;
    NEED(set && out);
    FILE *f = open_state();
    while (f && !found && fgets(line, sizeof line, f))
        found = sscanf(line, "xid %95s %llu", g.uuid, &xid) == 2 && seen++ == delivered;
    if (f) fclose(f);
    if (!found) return TIMEOUT;
    delivered++;
    *out = (Event){NULL, 8, xid, ~0U, ~0U};
    return handle_for(&g, &out->device);
}

/* ---- finding devices ---- */

static int parse_pci(const char *id, Pci *p) {
    memset(p, 0, sizeof *p);
    return sscanf(id, "%x:%x:%x", &p->domain, &p->bus, &p->device) == 3;
}

int nvmlDeviceGetCount_v2(unsigned *out) {
    State s;
    TRY(ready(&s));
    NEED(out);
    *out = s.count; /* includes the GPUs that answer with an error */
    return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle *out) {
    State s;
    TRY(ready(&s));
    NEED(index < (unsigned)s.count);
    return handle_for(&s.gpus[index], out);
}

int nvmlDeviceGetHandleByUUID(const char *uuid, Handle *out) {
    State s;
    TRY(ready(&s));
    NEED(uuid);
    for (int i = 0; i < s.count; i++)
        if (!strcmp(s.gpus[i].uuid, uuid)) return handle_for(&s.gpus[i], out);
    return NOT_FOUND;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *id, Handle *out) {
    State s;
    Pci wanted, p;
    TRY(ready(&s));
    NEED(id && parse_pci(id, &wanted));
    for (int i = 0; i < s.count; i++)
        if (parse_pci(s.gpus[i].pci, &p) && !memcmp(&p, &wanted, sizeof p))
            return handle_for(&s.gpus[i], out);
    return NOT_FOUND;
}

/* ---- device queries ---- */

#define ONE(name, value) \
    int name(Handle h, unsigned *out) { DEVICE(h); NEED(out); *out = (value); return OK; }
#define TWO(name, first, second) \
    int name(Handle h, unsigned *a, unsigned *b) { \
        DEVICE(h); NEED(a && b); *a = (first); *b = (second); return OK; }

ONE(nvmlDeviceGetIndex, g.index)
ONE(nvmlDeviceGetMinorNumber, g.index)
ONE(nvmlDeviceGetComputeMode, g.mode)
ONE(nvmlDeviceGetPowerUsage, WATTS * 1000)
ONE(nvmlDeviceGetPowerManagementLimit, 400 * 1000)
ONE(nvmlDeviceGetEnforcedPowerLimit, 400 * 1000)
ONE(nvmlDeviceIsMigDeviceHandle, g.is_instance)
ONE(nvmlDeviceGetMaxMigDeviceCount, g.instances ? 7 : 0)
ONE(nvmlDeviceGetGpuInstanceId, g.instance + 1)
ONE(nvmlDeviceGetComputeInstanceId, 0)
TWO(nvmlDeviceGetMigMode, g.instances > 0, g.instances > 0)
TWO(nvmlDeviceGetCudaComputeCapability, 8, 0)

int nvmlDeviceGetMigDeviceHandleByIndex(Handle h, unsigned index, Handle *out) {
    State s;
    DEVICE(h);
    TRY(ready(&s));
    for (Gpu *p = s.gpus + s.count; p < s.gpus + s.count + s.instances; p++)
        if (p->index == g.index && p->instance == (int)index) return handle_for(p, out);
    return NOT_FOUND;
}

int nvmlDeviceGetName(Handle h, char *out, unsigned n) { DEVICE(h); return text(g.name, out, n); }
int nvmlDeviceGetUUID(Handle h, char *out, unsigned n) { DEVICE(h); return text(g.uuid, out, n); }

int nvmlDeviceGetPciInfo_v3(Handle h, Pci *p) {
    DEVICE(h);
    NEED(p);
    if (!parse_pci(g.pci, p)) return UNKNOWN;
    p->id = 0x20B010DE;
    snprintf(p->legacy, sizeof p->legacy, "%04X:%02X:%02X.0", p->domain, p->bus, p->device);
    snprintf(p->text, sizeof p->text, "%08X:%02X:%02X.0", p->domain, p->bus, p->device);
    return OK;
}

int nvmlDeviceGetMemoryInfo_v2(Handle h, Memory2 *m) {
    DEVICE(h);
    NEED(m);
    if (m->version != (2 << 24 | sizeof *m)) return STRUCT_MISMATCH;
    if (g.no_memory) return NOT_SUPPORTED;
    if (g.instances) return NO_PERMISSION;
    u64 reserved = g.reserved < g.total ? g.reserved : g.total;
    u64 room = g.total - reserved, used = scan(&g, NULL, NULL, 0).mib;
    if (used > room) used = room;
    *m = (Memory2){m->version, g.total * MIB, reserved * MIB, (room - used) * MIB, used * MIB};
    return OK;
}

int nvmlDeviceGetMemoryInfo(Handle h, Memory *m) {
    Memory2 v2 = {.version = 2 << 24 | sizeof v2};
    TRY(nvmlDeviceGetMemoryInfo_v2(h, &v2));
    NEED(m);
    *m = (Memory){v2.total, v2.free, v2.used + v2.reserved};
    return OK;
}

int nvmlDeviceGetUtilizationRates(Handle h, unsigned *rates) {
    DEVICE(h);
    NEED(rates);
    if (g.instances || g.is_instance) return NOT_SUPPORTED;
    int busy = scan(&g, "compute", NULL, 0).count || scan(&g, "mps", NULL, 0).count;
    rates[0] = busy ? 90 : 0;
    rates[1] = busy ? 40 : 0;
    return OK;
}

int nvmlDeviceGetTemperature(Handle h, unsigned sensor, unsigned *out) {
    DEVICE(h);
    NEED(out && sensor == 0);
    *out = 45;
    return OK;
}

int nvmlDeviceGetTemperatureV(Handle h, Temperature *t) {
    NEED(t);
    return nvmlDeviceGetTemperature(h, t->sensor, (unsigned *)&t->celsius);
}

int nvmlDeviceGetTotalEnergyConsumption(Handle h, u64 *millijoules) {
    struct timespec now;
    DEVICE(h);
    NEED(millijoules);
    if (g.is_instance) return NOT_SUPPORTED;
    clock_gettime(CLOCK_MONOTONIC, &now);
    *millijoules = WATTS * (now.tv_sec * 1000ULL + now.tv_nsec / 1000000);
    return OK;
}

/* Every CPU of the machine is near every GPU. */
int nvmlDeviceGetCpuAffinity(Handle h, unsigned words, unsigned long *mask) {
    DEVICE(h);
    NEED(words && mask);
    const unsigned long bits = 8 * sizeof *mask, cpus = sysconf(_SC_NPROCESSORS_CONF);
    memset(mask, 0, words * sizeof *mask);
    for (unsigned long i = 0; i < cpus && i < words * bits; i++) mask[i / bits] |= 1UL << i % bits;
    return OK;
}

int nvmlDeviceGetCpuAffinityWithinScope(Handle h, unsigned words, unsigned long *mask, unsigned scope) {
    (void)scope;
    return nvmlDeviceGetCpuAffinity(h, words, mask);
}

/* NVLink joins the one pair of indices in $FAKE_NVML_NVLINK, such as "1 4". */
int nvmlDeviceGetP2PStatus(Handle first, Handle second, unsigned capability, unsigned *status) {
    Gpu a, b;
    TRY(device(first, &a));
    TRY(device(second, &b));
    NEED(status);
    const char *pair = getenv("FAKE_NVML_NVLINK");
    int i = -1, j = -1, x = a.index, y = b.index;
    if (pair) sscanf(pair, "%d %d", &i, &j);
    *status = capability == 2 && ((x == i && y == j) || (x == j && y == i)) ? 0 : 5;
    return OK;
}

/* Indices 0-1, 2-3, ... share a PCIe switch (10); 0-3, 4-7, ... a NUMA node (40); else 50. */
int nvmlDeviceGetTopologyCommonAncestor(Handle first, Handle second, unsigned *level) {
    Gpu a, b;
    TRY(device(first, &a));
    TRY(device(second, &b));
    NEED(level);
    *level = a.index == b.index ? 0 : a.index / 2 == b.index / 2 ? 10 : a.index / 4 == b.index / 4 ? 40 : 50;
    return OK;
}
