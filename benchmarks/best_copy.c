// Five ways to copy blocks of whole cache lines. Which is fastest depends on the processor.
#include <stddef.h>
#include <string.h>

typedef void Way(char* target, const char* source, size_t nbytes, const char* later);

void copy_blocks(Way* way, char** targets, char** sources, size_t count, size_t nbytes) {
  for (size_t index = 0; index < count; ++index) {
    for (size_t line = 0; line < 4 && index + 1 < count; ++line) {
      __builtin_prefetch(sources[index + 1] + 64 * line);
    }
    way(targets[index], sources[index], nbytes, sources[index + 2 < count ? index + 2 : index]);
  }
  __atomic_thread_fence(__ATOMIC_SEQ_CST);
}

void libc_memcpy(char* target, const char* source, size_t nbytes, const char* later) {
  memcpy(target, source, nbytes);
}

void prefetching(char* target, const char* source, size_t nbytes, const char* later) {
  for (size_t at = 0; at < nbytes; at += 64) {
    if (at + 2048 < nbytes) {
      __builtin_prefetch(target + at + 2048, 1);
      __builtin_prefetch(source + at + 2048);
    }
    memcpy(target + at, source + at, 64);
  }
}

#if defined(__x86_64__)
#include <immintrin.h>

void rep_movsb(char* target, const char* source, size_t nbytes, const char* later) {
  __asm__ volatile("rep movsb" : "+D"(target), "+S"(source), "+c"(nbytes) : : "memory");
}

void streaming(char* target, const char* source, size_t nbytes, const char* later) {
#if defined(__AVX512F__)
  for (size_t at = 0; at < nbytes; at += 64) {
    _mm512_stream_si512((void*)(target + at), _mm512_load_si512(source + at));
  }
#elif defined(__AVX2__)
  for (size_t at = 0; at < nbytes; at += 32) {
    _mm256_stream_si256((void*)(target + at), _mm256_load_si256((const void*)(source + at)));
  }
#else
  for (size_t at = 0; at < nbytes; at += 16) {
    _mm_stream_si128((void*)(target + at), _mm_load_si128((const void*)(source + at)));
  }
#endif
}

void streaming_prefetching(char* target, const char* source, size_t nbytes, const char* later) {
  for (size_t at = 0; at < nbytes; at += 64) {
    __builtin_prefetch(later + at, 0, 2);
    streaming(target + at, source + at, 64, later);
  }
}
#endif
