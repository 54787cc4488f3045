# frozen_string_literal: true

require_relative "native/program"

class TestBuiltinSchedulerBackend < Test::Unit::TestCase
  include NativeProgram

  def test_contract = assert_native_program("backend")
end
