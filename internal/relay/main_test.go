package relay_test

import (
	"testing"

	"github.com/semel/semel/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }
