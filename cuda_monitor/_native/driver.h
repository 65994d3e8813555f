/* Finds the CUDA driver's functions at run time, so that importing the package needs no driver. */
#ifndef CUDA_MONITOR_DRIVER_H
#define CUDA_MONITOR_DRIVER_H

#include <cuda.h>
#include <dlfcn.h>

static CUresult cm_no_driver() { return CUDA_ERROR_NOT_FOUND; }

static void *cm_driver_function(const char *name) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NODELETE);
    void *function = driver ? dlsym(driver, name) : NULL;
    if (driver) dlclose(driver);
    return function ? function : (void *)cm_no_driver;
}

/* In two steps, so that cuda.h turns the name into that of the function's present version. */
#define CM_TEXT(name) #name
#define CM_DRIVER(name) ((__typeof__(&name))cm_driver_function(CM_TEXT(name)))

/* A callback must not wait for the loader, so its calls are looked up beforehand. */
#define CM_DECLARE(name) static __typeof__(&name) cm_##name;
#define CM_LOOK_UP(name) cm_##name = CM_DRIVER(name);

#endif
