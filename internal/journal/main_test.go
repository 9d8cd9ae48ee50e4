package journal

import (
	"testing"

	"github.com/semel/semel/internal/testing/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }
