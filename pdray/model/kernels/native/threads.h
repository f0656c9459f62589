// Runs loops on torch's own OpenMP threads.
#pragma once

#include "vectors.h"

#define EXPORT __attribute__((visibility("default")))

// Filled in by the loader. With pragmas, the compiler's own runtime would start threads that compete with torch's.
struct OpenMP {
    void (*parallel)(void (*body)(void*), void* data, unsigned threads, unsigned flags);
    int (*max_threads)();
};
EXPORT inline OpenMP openmp;

// Calls `body(first, end)` on ranges of `chunk` that cover 0 to `count`, each on whichever thread is free.
template <class Body> void parallel_for(long count, long chunk, const Body& body) {
    long next = 0;
    auto work = [&] {
        for (long first; (first = __atomic_fetch_add(&next, chunk, __ATOMIC_RELAXED)) < count;)
            body(first, min(first + chunk, count));
    };
    auto run = [](void* data) { (*static_cast<decltype(work)*>(data))(); };
    count > chunk ? openmp.parallel(run, &work, 0, 0) : run(&work);
}

// Memory that a thread keeps between calls. Its contents are undefined.
template <class T> class Scratch {
    T* data = nullptr;
    long capacity = 0;

public:
    ~Scratch() { delete[] data; }

    T* take(long count) {
        if (count > capacity) {
            delete[] data;
            data = new T[capacity = count];
        }
        return data;
    }
};
