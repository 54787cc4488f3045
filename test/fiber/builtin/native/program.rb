# frozen_string_literal: true

require "test/unit"
require "rbconfig"
require "shellwords"
require "tmpdir"

# Compiles and runs a C program of this directory.
module NativeProgram
  SOURCE = File.expand_path("../../../..", __dir__)

  private

  def assert_native_program(name)
    headers = $LOAD_PATH.map { |path| File.expand_path("../include/#{RbConfig::CONFIG["arch"]}", path) }
                        .find { |path| File.exist?("#{path}/ruby/config.h") }
    omit "needs the build tree and its compiler" if !headers || RbConfig::CONFIG["CROSS_COMPILING"] == "yes"
    omit "this Ruby has no built-in scheduler" unless File.read("#{headers}/ruby/config.h").include?("BUILTIN_SCHEDULER_")

    compiler = RbConfig::CONFIG.values_at("CC", "CPPFLAGS", "ARCH_FLAG").join(" ").shellsplit
    includes = [headers, "#{SOURCE}/include", SOURCE].map { |path| "-I#{path}" }
    Dir.mktmpdir do |directory|
      assert_command(*compiler, *includes, "-pthread", "-o", name, "#{__dir__}/#{name}.c", chdir: directory)
      assert_command("#{directory}/#{name}", chdir: directory)
    end
  end

  def assert_command(*command, **)
    output = IO.popen(command, err: %i[child out], **, &:read)
    assert_predicate Process.last_status, :success?, output
  end
end
