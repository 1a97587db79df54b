"""How every public function runs: it is checked and planned once, and later calls repeat the plan."""
