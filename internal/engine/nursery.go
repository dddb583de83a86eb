package engine

import (
	"sync"
	"time"
)

// nurseryTime is the longest that a claim goes without timers of its own.
const nurseryTime = 20 * time.Millisecond

// nursery holds new claims under one timer. Most end within a few round
// trips, and never need their own.
type nursery struct {
	mu     sync.Mutex
	claims []*Claim
	armed  bool
}

func (n *nursery) add(c *Claim) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.claims = append(n.claims, c)
	c.place = len(n.claims)
	if !n.armed {
		n.armed = true
		time.AfterFunc(nurseryTime, n.graduate)
	}
}

func (n *nursery) remove(c *Claim) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if c.place == 0 {
		return
	}
	last := len(n.claims) - 1
	moved := n.claims[last]
	n.claims[c.place-1], moved.place = moved, c.place
	n.claims[last], n.claims, c.place = nil, n.claims[:last], 0
}

func (n *nursery) graduate() {
	n.mu.Lock()
	claims := n.claims
	n.claims, n.armed = nil, false
	for _, c := range claims {
		c.place = 0
	}
	n.mu.Unlock()
	for _, c := range claims {
		c.startTimers()
	}
}
