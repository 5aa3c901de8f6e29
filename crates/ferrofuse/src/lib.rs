//! Lazy arrays with a fusing compiler, for the CPU, CUDA, Metal and Vulkan.
