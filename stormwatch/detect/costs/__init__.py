"""Works out what failed attempts have wasted, in attempts and in dollars."""
