// Replaces a header that Backend.hpp includes but does not use, and that needs all operators.
#pragma once
